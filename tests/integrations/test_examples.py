"""The examples under scripts/. The job with two ranks runs the distributed ones again."""

import re

from jobs.parts import example


def test_the_language_model_learns_and_resumes():
    (first, before), (second, after) = re.findall(r"(\d+) packs.* (\S+)", example("language_model"))
    assert (first, second) == ("160", "320") and float(after) < float(before) < 1


def test_the_image_model_learns():
    right, seen = re.findall(r"(\d+) of (\d+)", example("images"))[-1]
    assert int(right) > 90 and seen == "101"


def test_the_click_model_learns():
    right, seen = re.findall(r"(\d+) of (\d+)", example("click_log"))[-1]
    assert int(right) > 10_500 and seen == "12000"
