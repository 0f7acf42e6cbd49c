"""From files to the pixels that a backbone sees."""
