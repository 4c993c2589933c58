# A registry's export from a German Windows machine, with relapses and MRI scans in files of their own.
encoding: cp1252
date_order: dmy
decimal: ","
missing: [k.A.]
columns:
  patient_id: Patientennummer
  visit_date: Datum
  sex: Geschlecht
  dmt: Therapie
codes:
  edss: {99: null}
  sex: {1: M, 2: F}
  dmt: {keine: none}
tables:
  relapses:
    file: schuebe.csv
    columns: {relapse_date: Beginn}
  mri:
    file: mrt.csv
    columns: {mri_date: Datum, t2_lesion_volume: Volumen}
    units: {t2_lesion_volume: mm3}
