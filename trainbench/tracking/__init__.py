"""The MLflow tracking store, where results are published and RCP tables are kept."""
