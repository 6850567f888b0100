"""What every package uses: errors, files, stored models, findings, statistics and redaction."""
