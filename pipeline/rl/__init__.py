"""Problems whose answers can be checked: reading them, answering them, and rewarding the answers."""
