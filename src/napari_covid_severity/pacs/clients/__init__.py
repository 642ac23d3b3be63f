"""The DIMSE and DICOMweb clients. Each imports its network library only when it is used."""
