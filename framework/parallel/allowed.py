from framework.parallel.shard import Allowed as Allowed
