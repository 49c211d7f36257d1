"""What people look at, and files for other tools: the page, plots, heatmaps and exports."""
