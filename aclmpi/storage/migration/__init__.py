"""Turning what earlier versions stored into the current format, in memory, as it is opened.

This package alone knows the earlier formats. It never writes, so a folder that is only read stays
as it was. Each file is migrated from its own format: a run that one version began and another
finished has files of both.

A step describes the past, so it spells out the names and widths of its own time, and does not
take them from the code that writes today. To change a format, raise its number, add one step to
its chain, and add a sample to tests/stored/.
"""
