"""Tests of random draws. Each array of draws has one row for each call of the sampler.

Every test compares a statistic with a Chernoff or Hoeffding bound, which holds at any sample size,
and shares `FALSE_ALARMS` with the other tests of its family.
"""
