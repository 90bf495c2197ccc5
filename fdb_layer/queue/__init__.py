"""The transactions on items: storing, leasing and settling them."""
