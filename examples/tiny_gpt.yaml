# A Llama-shaped model that a laptop pretrains in under a minute, for the demo and the tutorial.
# Each key is a flag. The headings are only for the reader.
model:
  num_layers: 2
  hidden_size: 128
  ffn_hidden_size: 352
  num_attention_heads: 4
  max_position_embeddings: 128
  position_embedding_type: rope
  normalization: RMSNorm
  swiglu: true
  disable_bias_linear: true
  untie_embeddings_and_output_weights: true
  init_method_std: 0.06
  hidden_dropout: 0
  attention_dropout: 0
data:
  tokenizer_model: tokenizer.model
  data_path: corpus_text_document
  split: 90,10,0
training:
  seq_length: 128
  micro_batch_size: 4
  global_batch_size: 8
  train_iters: 300
  lr: 1.5e-3
  lr_decay_style: cosine
  lr_warmup_iters: 20
reporting:
  log_interval: 100
  eval_interval: 100
  full_validation: true
  save_interval: 100
