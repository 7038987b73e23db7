"""Experiments on one machine: the in-process runtime, comparisons, figures and reports."""
