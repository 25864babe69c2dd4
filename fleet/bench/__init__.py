"""`fleet bench`: each measure beside its baseline, in the same run."""
