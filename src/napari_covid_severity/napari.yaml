name: napari-covid-severity
display_name: COVID-19 CT severity
categories: [Measurement, Segmentation, Visualization]
contributions:
  commands:
    - id: napari-covid-severity.widget
      title: Grade a chest CT
      python_name: napari_covid_severity.viewer.widget:SeverityWidget
    - id: napari-covid-severity.staging
      title: Stage a chest CT
      python_name: napari_covid_severity.viewer.staging_widget:StagingWidget
    - id: napari-covid-severity.read
      title: Read a CT scan
      python_name: napari_covid_severity.viewer.reader:get_reader
    - id: napari-covid-severity.sample
      title: Open the synthetic chest
      python_name: napari_covid_severity.viewer.reader:open_sample
    - id: napari-covid-severity.write
      title: Save a mask or heat map as NIfTI
      python_name: napari_covid_severity.viewer.layers.writers:write_layer
  widgets:
    - command: napari-covid-severity.widget
      display_name: COVID-19 severity
    - command: napari-covid-severity.staging
      display_name: COVID-19 staging
  readers:
    # DICOM files may have any name; the reader declines what is not CT.
    - command: napari-covid-severity.read
      filename_patterns: ["*"]
      accepts_directories: true
  writers:
    - command: napari-covid-severity.write
      layer_types: [labels]
      filename_extensions: [.nii.gz, .nii]
      display_name: NIfTI on the scan's grid
    - command: napari-covid-severity.write
      layer_types: [image]
      filename_extensions: [.nii.gz, .nii]
      display_name: NIfTI on the scan's grid
  sample_data:
    - command: napari-covid-severity.sample
      key: synthetic-chest
      display_name: Synthetic chest CT (not a patient)
