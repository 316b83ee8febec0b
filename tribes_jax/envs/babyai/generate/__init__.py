"""Fresh levels on the device, from the recipes in `catalogue`."""
