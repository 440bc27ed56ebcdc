"""`data fetch`, `data prepare` and `data stage`, which fill a folder and harm no file in it."""
