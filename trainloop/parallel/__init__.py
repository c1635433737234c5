"""Several processes: what they say to each other, and how they share one model."""

from trainloop.parallel import processes
from trainloop.parallel.replicas import Replicas
from trainloop.parallel.single import Parallel


def connect() -> Parallel:
    """Join the other processes, if there are any, and choose how the model is spread over them."""
    processes.join()
    return Replicas() if processes.size() > 1 else Parallel()
