"""Plans and checks the topics and ACLs that an app needs."""
