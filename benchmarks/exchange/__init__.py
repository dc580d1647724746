"""Counts and times the exchange between devices, on the shapes of MLPerf's DLRM-DCNv2."""
