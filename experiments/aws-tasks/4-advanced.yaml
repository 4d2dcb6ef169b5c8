# Builds of four to seven steps.
- {id: new-colleague, tier: advanced, parts: [create-group, create-user, add-user-to-group, create-secret]}
- {id: audit-trail, tier: advanced, parts: [create-bucket, enable-versioning, create-log-group, set-log-retention]}
- {id: worker-service, tier: advanced, parts: [create-repository, create-queue, create-log-group, create-log-stream]}
- {id: static-site, tier: advanced, parts: [create-bucket, put-object, put-parameter, create-topic]}
- {id: message-hub, tier: advanced, parts: [create-topic, create-secret, create-queue, create-user, create-bucket]}
- {id: team-workspace, tier: advanced, parts: [create-user, create-group, add-user-to-group, create-bucket, enable-versioning]}
- {id: order-pipeline, tier: advanced, parts: [create-topic, create-queue, subscribe-queue, tag-queue, create-table, put-item]}
- {id: scheduled-job, tier: advanced, parts: [create-role, attach-role-policy, schedule-rule, create-log-group, create-alarm]}
- id: data-lake
  tier: advanced
  parts: [create-bucket, enable-versioning, block-public-policies, create-stream, extend-stream-retention, create-role, attach-role-policy]
- {id: release-channel, tier: advanced, unseen: true, parts: [put-parameter, create-repository, create-topic, create-group]}
