"""One module for each group of benchmarks. All are imported to be listed, so heavy imports wait until they are used."""
