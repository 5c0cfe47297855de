"""Where a checkpoint's bytes come from: the local disk, or object storage. `Folder` is built on either."""
