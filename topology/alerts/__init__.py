"""Alert rules, the state of each alert, and its delivery to webhooks."""
