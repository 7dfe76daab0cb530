"""Shipped recipes that tests compare with."""

from components.weights.sources.recipes import shipped_table


def shipped_recipe(name):
    return shipped_table().named(name).recipe(name)


FASTH3_V2 = shipped_recipe("fasth3_v2").schedule
