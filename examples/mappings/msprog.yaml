# The toy data of msprog (Montobbio et al., Mult Scler J 2024): visits, and relapse dates in a second file.
#   fedward check ms --data MSprog_toydata_visits.csv --mapping examples/mappings/msprog.yaml
columns: {patient_id: id, visit_date: date}
tables:
  relapses: {file: MSprog_toydata_relapses.csv}
