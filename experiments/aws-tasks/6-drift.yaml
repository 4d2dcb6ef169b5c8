# The parts are built for the agent, and then two or three of the drifts spoil them.

- id: drifted-bucket
  tier: drift
  parts: [create-bucket, enable-versioning, tag-bucket, put-object, block-public-policies]
  wordings:
    - The bucket $bucket should be versioned, block public policies, have the tag team=$team and hold the object $key. Repair any drift.
  held_out_wordings:
    - "Bring the bucket $bucket back to its spec: versioning on, public policies blocked, tag team=$team, and an object $key."
  drifts:
    - change: aws s3api put-bucket-versioning --bucket $bucket --versioning-configuration Status=Suspended
      repair: aws s3api put-bucket-versioning --bucket $bucket --versioning-configuration Status=Enabled
    - change: aws s3api delete-bucket-tagging --bucket $bucket
      repair: aws s3api put-bucket-tagging --bucket $bucket --tagging 'TagSet=[{Key=team,Value=$team}]'
    - change: aws s3api delete-object --bucket $bucket --key $key
      repair: aws s3api put-object --bucket $bucket --key $key
    - change: aws s3api put-public-access-block --bucket $bucket --public-access-block-configuration BlockPublicPolicy=false
      repair: aws s3api put-public-access-block --bucket $bucket --public-access-block-configuration BlockPublicPolicy=true

- id: drifted-logs
  tier: drift
  parts: [create-log-group, set-log-retention, create-log-stream, put-parameter]
  wordings:
    - The log group $log_group should keep logs for $days days and have the stream $log_stream, and the parameter $parameter should be $setting. Repair any drift.
  held_out_wordings:
    - "Restore this spec: log group $log_group with $days days of retention and a stream $log_stream; parameter $parameter set to $setting."
  drifts:
    - change: aws logs delete-retention-policy --log-group-name $log_group
      repair: aws logs put-retention-policy --log-group-name $log_group --retention-in-days $days
    - change: aws logs delete-log-stream --log-group-name $log_group --log-stream-name $log_stream
      repair: aws logs create-log-stream --log-group-name $log_group --log-stream-name $log_stream
    - change: aws ssm put-parameter --name $parameter --value changed --type String --overwrite
      repair: aws ssm put-parameter --name $parameter --value $setting --type String --overwrite

- id: drifted-queue
  tier: drift
  parts: [create-queue, set-visibility-timeout, tag-queue, schedule-rule]
  wordings:
    - The queue $queue should have a visibility timeout of $seconds seconds and the tag team=$team, and the rule $rule should be enabled. Repair any drift.
  held_out_wordings:
    - "Restore this spec: queue $queue with the tag team=$team and $seconds seconds of visibility timeout; rule $rule enabled."
  drifts:
    - change: aws sqs set-queue-attributes --queue-url $queues/$queue --attributes VisibilityTimeout=5
      repair: aws sqs set-queue-attributes --queue-url $queues/$queue --attributes VisibilityTimeout=$seconds
    - change: aws sqs untag-queue --queue-url $queues/$queue --tag-keys team
      repair: aws sqs tag-queue --queue-url $queues/$queue --tags team=$team
    - change: aws events disable-rule --name $rule
      repair: aws events enable-rule --name $rule

- id: drifted-access
  tier: drift
  unseen: true
  parts: [create-user, create-group, add-user-to-group, attach-role-policy, create-secret]
  wordings:
    - $user should be in the group $group, the role $role should have the policy $policy, and the secret $secret should be $password. Repair any drift.
  held_out_wordings:
    - "Restore this spec: user $user in the group $group; managed policy $policy on the role $role; secret $secret holding $password."
  drifts:
    - change: aws iam remove-user-from-group --user-name $user --group-name $group
      repair: aws iam add-user-to-group --user-name $user --group-name $group
    - change: aws iam detach-role-policy --role-name $role --policy-arn arn:aws:iam::aws:policy/$policy
      repair: aws iam attach-role-policy --role-name $role --policy-arn arn:aws:iam::aws:policy/$policy
    - change: aws secretsmanager put-secret-value --secret-id $secret --secret-string changed
      repair: aws secretsmanager put-secret-value --secret-id $secret --secret-string $password
