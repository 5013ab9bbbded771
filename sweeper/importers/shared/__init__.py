"""The steps that importers share. Each `carry_` function carries some of a config's keys over into the draft."""
