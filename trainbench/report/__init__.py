"""The document that describes a result, and its renderers. Nothing here knows any kind of job."""
