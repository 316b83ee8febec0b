"""The drawn map tells the truth about the board."""

import itertools
import re

import numpy as np
from matplotlib.path import Path

from tribes_jax.envs.diplomacy import board
from tribes_jax.envs.diplomacy.viewer.schematic import POINTS, lines, schematic


def test_no_two_lines_cross():
    def side(a, b, c):
        (x, y), (u, v) = POINTS[b] - POINTS[a], POINTS[c] - POINTS[a]
        return np.sign(x * v - y * u)

    for (a, b), (c, d) in itertools.combinations(lines(), 2):
        assert len({a, b, c, d}) < 4 or side(a, b, c) == side(a, b, d) or side(c, d, a) == side(c, d, b), (
            a,
            b,
            c,
            d,
        )


def test_regions_share_a_side_exactly_where_provinces_border():
    drawn = schematic()
    rings = {
        name: [
            [tuple(map(int, point.split(","))) for point in ring.split()]
            for ring in re.findall("M(.*?)Z", province["outline"])
        ]
        for name, province in drawn["provinces"].items()
    }
    sides = [
        {frozenset(pair) for ring in rings[name] for pair in itertools.pairwise([*ring, ring[0]])}
        for name in board.PROVINCES
    ]
    assert [
        [one is not other and bool(one & other) for other in sides] for one in sides
    ] == board.BORDERS.tolist()
    for name, point in (drawn["coasts"] | POINTS).items():
        assert any(Path(ring).contains_point(point) for ring in rings[name[:3]]), name
