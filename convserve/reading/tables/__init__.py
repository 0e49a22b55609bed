"""Tables of every format become one `Table`, whose columns get roles and whose rows become items."""
