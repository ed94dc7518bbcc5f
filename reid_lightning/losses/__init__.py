"""Losses as plain functions. Each masks what a batch lacks, so none fails on an unlucky one."""
