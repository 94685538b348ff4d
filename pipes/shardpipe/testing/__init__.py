from shardpipe.testing.sources import check_source as check_source
from shardpipe.testing.transforms import check_transform as check_transform
