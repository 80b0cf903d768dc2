"""What each command that reads data or trains does. These modules wire up the layers below."""
