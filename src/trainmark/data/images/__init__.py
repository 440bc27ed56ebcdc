"""Sets of images, and loading them onto a device. Internal.

Start at dataset.py, which opens class folders (folders.py) or shards (shard_set.py) as the
`ImageSet`s of sets.py. loader.py turns such a set into batches.
"""
