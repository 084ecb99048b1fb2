# A tiny Llama on synthetic tokens, which trains in seconds on a CPU. The manual's examples use it.
# Flags on the command line override these.
#
#   python pretrain_gpt.py --config examples/tiny.yaml
model:
  num_layers: 4
  hidden_size: 64
  num_attention_heads: 4
  swiglu: true
  normalization: RMSNorm
  position_embedding_type: rope
  disable_bias_linear: true
  max_position_embeddings: 64
  hidden_dropout: 0
  attention_dropout: 0
training:
  seq_length: 64
  micro_batch_size: 2
  global_batch_size: 8
  train_iters: 40
  lr: 1e-3
data:
  mock_data: true
  tokenizer_type: NullTokenizer
  vocab_size: 256
logging:
  log_interval: 10
  eval_iters: 2
