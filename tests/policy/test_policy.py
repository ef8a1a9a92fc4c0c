import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tvc import InputError, Policy, parse_policy
from tvc.policy.selection import Attended, Diverse
from tvc.policy.triggers import Answer, Attention, Bridge, Every, Margin, Midpoint, Reflection


def test_presets_take_overrides_and_the_last_one_wins():
    assert parse_policy("paper") == Policy(when=(Midpoint(),), place="move", pool=4, max_looks=1)
    assert parse_policy(" Paper, WHEN=every:256+Answer, place=turn, max-looks=2,place=append") == Policy(
        when=(Every(256), Answer()), place="append", pool=4, max_looks=2
    )
    assert parse_policy("paper,select=diverse:0.5").pool == 1
    assert parse_policy("select=diverse:0.5,pool=2") == parse_policy("pool=2")
    assert parse_policy("pool=2") == parse_policy("auto,pool=2")


@pytest.mark.parametrize(
    ("spec", "bridge"),
    [("bridge=Wait, let me look.,pool=2", "Wait, let me look."), ('bridge="a, b=c\\n",pool=2', "a, b=c\n")],
)
def test_a_bridge_may_hold_commas(spec, bridge):
    policy = parse_policy(spec)
    assert (policy.bridge, policy.pool) == (bridge, 2)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("papre", "did you mean 'paper'"),
        ("paper,plcae=move", "did you mean 'place'"),
        ("paper,place=moove", "did you mean 'move'"),
        ("paper,when=midpiont", "did you mean 'midpoint'"),
        ("paper,when=every", "every:256"),
        ("paper,when=every:0", "positive"),
        ("when=margin", "margin:0.25"),
        ("when=attention:1.5", "at most 1"),
        ("select=diverse:0", "above 0"),
        ("select=atended:0.5", "did you mean 'attended:F'"),
        ("when=no_such_module:Trigger", "No module named"),
        ("select=os:getcwd", "not a class with a `views` or `choose` method"),
        ("paper,pool=0", "from 1 to"),
        ("paper,pool=2.5", "whole number"),
        ("paper,append", "key=value"),
        ("paper,show=nothing", "would delete the image"),
        ("when=bridge,bridge=", "not empty"),
        ('bridge="open', "malformed"),
        ("paper," + "pool=1," * 1000, "limit"),
    ],
)
def test_mistakes_are_named(spec, message):
    with pytest.raises(InputError, match=message):
        parse_policy(spec)


triggers = st.sampled_from([Midpoint(), Reflection(), Bridge(), Answer()]) | st.builds(Every, st.integers(1, 10**6))
shares = st.floats(0, 1, exclude_min=True)
triggers |= st.builds(Margin, shares) | st.builds(Attention, shares)


@given(
    st.builds(
        Policy,
        when=st.lists(triggers, min_size=1, max_size=3).map(tuple),
        place=st.sampled_from(["append", "turn"]),
        show=st.sampled_from(["image", "nothing", "blank"]),
        pool=st.integers(1, 256),
        select=st.none() | st.builds(Attended, shares) | st.builds(Diverse, shares),
        max_looks=st.integers(1, 99),
        bridge=st.text(min_size=1) | st.text('a,="\\ ', min_size=1),
    )
)
def test_a_policy_survives_its_own_string(policy):
    assert parse_policy(str(policy)) == policy


WORDS = ["paper", "none", ",", "=", ":", "+", '"', "\\", " ", "when", "pool", "bridge", "every", "4", "²", "-", "\n"]


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=2), max_size=12).map("".join))
def test_any_string_gives_a_policy_or_a_clear_error(spec):
    with contextlib.suppress(InputError):
        assert isinstance(parse_policy(spec), Policy)
