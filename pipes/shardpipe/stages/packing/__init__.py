"""Stages that put rows together by their lengths."""
