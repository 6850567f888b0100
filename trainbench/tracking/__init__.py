"""MLflow: where series are published and RCP tables are kept. Imported only when used."""
