from shardpipe.testing.transforms import check_transform as check_transform
