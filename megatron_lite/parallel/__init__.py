"""Process groups, collectives, sharded layers and shard boxes."""
