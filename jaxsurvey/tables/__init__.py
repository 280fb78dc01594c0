"""Files and data frames in; labelled results out."""
