# R's side of measure.py. The code to time comes on standard input.
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages(library(arguments[2], character.only = TRUE))
limits <- as.numeric(arguments[4:6])
clock <- function() {
  if (arguments[3] == "cpu") sum(proc.time()[1:2]) else as.numeric(Sys.time())
}

d <- list()
for (path in list.files(arguments[1], "integer$|double$", full.names = TRUE)) {
  stem <- tools::file_path_sans_ext(path)
  values <- readBin(path, tools::file_ext(path), file.size(path) / 4)
  levels <- paste0(stem, ".levels")
  d[[basename(stem)]] <- if (file.exists(levels)) readLines(levels)[values + 1] else values
}
d <- as.data.frame(d)
first_row <- function(found) c(coef(found)[1], SE(found)[1])

code <- parse(file("stdin"))
times <- c()
while (length(times) < 2 || (sum(times[-1]) < limits[1] && length(times) < limits[2])) {
  began <- clock()
  answer <- suppressWarnings(eval(code, new.env()))
  times <- c(times, clock() - began)
  if (times[1] > limits[3]) break
}
peak <- grep("VmHWM", readLines("/proc/self/status"), value = TRUE)
mb <- as.numeric(gsub("\\D", "", peak)) / 1024
cat("\n", sprintf("%.12g", c(times[1], min(times), mb, unlist(answer))), "\n")
