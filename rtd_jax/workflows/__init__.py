"""What each command does: these modules wire up the layers below them."""
