"""A series: its frozen plan, its folder, and the driver that fills the folder with runs."""
