"""PACS dialogs. No server is contacted until the user presses a button."""
