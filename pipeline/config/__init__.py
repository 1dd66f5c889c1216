"""Typed settings. Keys hash their resolved values, never this code, so no computation lives here."""
