"""Accepting drafts, draft trees and n-gram lookup."""
