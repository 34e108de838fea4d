"""Tables of many series, some of which may need a plan of their own, or have no answer."""
