"""Races the ranking example against the same model in TorchRec, from Parquet files to an AUC."""
