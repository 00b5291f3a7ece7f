from framework.parallel.shard import PictureShare as PictureShare
