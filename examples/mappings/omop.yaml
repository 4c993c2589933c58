# The `ms` study from an OMOP CDM 5.4 database on PostgreSQL. The URL's search_path names the CDM's schema:
#   fedward check ms --data "postgresql://reader@HOST/DATABASE?options=-csearch_path=cdm" --mapping omop.yaml
# Concepts are looked up by their SNOMED codes and RxNorm names. Compare them with how your site's data was loaded.
# MRI findings are not read: add a table `mri` with a query for your own concepts.
tables:
  # A visit is a day with an EDSS: SNOMED 273554001, the Kurtzke multiple sclerosis rating scale.
  visits:
    query: |
      SELECT person_id AS patient_id, day AS visit_date, value_as_number AS edss
      FROM (
        SELECT person_id, measurement_date AS day, measurement_concept_id AS concept_id, value_as_number FROM measurement
        UNION ALL
        SELECT person_id, observation_date, observation_concept_id, value_as_number FROM observation
      ) scores
      JOIN concept USING (concept_id)
      WHERE vocabulary_id = 'SNOMED' AND concept_code = '273554001' AND value_as_number IS NOT NULL

  # The first record of multiple sclerosis (SNOMED 24700007, or any kind of it) stands in for the onset, which is earlier.
  patients:
    query: |
      SELECT person_id AS patient_id,
        CASE gender_concept_id WHEN 8532 THEN 'F' WHEN 8507 THEN 'M' END AS sex,
        concat_ws('-', year_of_birth, month_of_birth, CASE WHEN month_of_birth > 0 THEN day_of_birth END) AS birth_date,
        min(condition_start_date) AS onset_date
      FROM person
      JOIN condition_occurrence USING (person_id)
      JOIN concept_ancestor ON descendant_concept_id = condition_concept_id
      JOIN concept ON concept_id = ancestor_concept_id
      WHERE vocabulary_id = 'SNOMED' AND concept_code = '24700007'
      GROUP BY person_id, gender_concept_id, year_of_birth, month_of_birth, day_of_birth

  # SNOMED 192929006, an exacerbation of multiple sclerosis. A record within 30 days of the last is the same relapse.
  relapses:
    query: |
      SELECT person_id AS patient_id, condition_start_date AS relapse_date
      FROM (
        SELECT person_id, condition_start_date,
          lag(condition_start_date) OVER (PARTITION BY person_id ORDER BY condition_start_date) AS previous
        FROM condition_occurrence
        JOIN concept_ancestor ON descendant_concept_id = condition_concept_id
        JOIN concept ON concept_id = ancestor_concept_id
        WHERE vocabulary_id = 'SNOMED' AND concept_code = '192929006'
      ) records
      WHERE previous IS NULL OR condition_start_date - previous > 30

  # An era of infusions ends with its last dose, so each drug that is given in courses holds until the next is due.
  # Of two eras that start on one day, the longer counts.
  treatments:
    query: |
      SELECT DISTINCT ON (person_id, drug_era_start_date)
        person_id AS patient_id, name AS dmt, drug_era_start_date AS start_date, drug_era_end_date + days AS stop_date
      FROM drug_era
      JOIN concept ON concept_id = drug_concept_id
      JOIN (VALUES
        ('interferon beta-1a', 0), ('interferon beta-1b', 0), ('peginterferon beta-1a', 0), ('glatiramer', 0),
        ('dimethyl fumarate', 0), ('diroximel fumarate', 0), ('monomethyl fumarate', 0), ('teriflunomide', 0),
        ('fingolimod', 0), ('siponimod', 0), ('ozanimod', 0), ('ponesimod', 0), ('natalizumab', 42), ('ofatumumab', 30),
        ('ocrelizumab', 183), ('ublituximab', 183), ('rituximab', 183), ('mitoxantrone', 91), ('cladribine', 365),
        ('alemtuzumab', 365)
      ) drugs (name, days) ON lower(concept_name) = name
      ORDER BY person_id, drug_era_start_date, stop_date DESC, name
