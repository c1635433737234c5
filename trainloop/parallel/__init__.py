"""Several processes: what they say to each other, and how they share one model."""

from trainloop.config import TrainConfig
from trainloop.parallel import processes
from trainloop.parallel.replicas import Replicas
from trainloop.parallel.single import Parallel


def connect(config: TrainConfig) -> Parallel:
    """Join the other processes, if there are any, and choose how the model is spread over them."""
    processes.join()
    if config.shard:
        from trainloop.parallel.shards import Shards  # late, since FSDP2 is slow to import

        processes.join_alone()
        return Shards(() if config.shard is True else tuple(config.shard), config.ordered_sums)
    return Replicas(config.ordered_sums) if processes.size() > 1 else Parallel()
