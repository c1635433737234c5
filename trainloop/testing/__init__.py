"""Proves that a Trainer resumes exactly, for your own test suite and for `trainloop verify`."""

from trainloop.testing.check import assert_resumes_exactly

__all__ = ["assert_resumes_exactly"]
