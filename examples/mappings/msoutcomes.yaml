# The sample data of R's MSoutcomes (Sharmin, Lorscheider, Kalincik et al.). It shows only the last relapse before each
# visit, so use it with the EDSS endpoint.
#   fedward check examples/ms-edss.yaml --data sample.csv --mapping examples/mappings/msoutcomes.yaml
columns: {patient_id: ID, visit_date: dateEDSS, days_since_relapse: daysPostRelapse}
# The file counts those days as negative.
units: {days_since_relapse: -1}
