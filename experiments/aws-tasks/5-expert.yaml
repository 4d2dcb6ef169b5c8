# Incidents. The agent has to look for the cause. Checks that pass at the start guard against collateral damage.

- id: public-bucket
  tier: expert
  values: {bucket: name, other: name, key: word}
  wordings: [One of our buckets has a policy that lets anyone read it. Remove that policy and keep the data., A bucket policy is exposing data to the world. Find it and delete it without losing objects.]
  held_out_wordings: [Auditors found a world-readable bucket. Take its policy away and leave its contents alone.]
  setup:
    - aws s3api create-bucket --bucket $other
    - aws s3api create-bucket --bucket $bucket
    - aws s3api put-object --bucket $bucket --key $key
    - >-
      aws s3api put-bucket-policy --bucket $bucket --policy
      '{"Statement":[{"Effect":"Allow","Principal":"*","Action":"s3:GetObject","Resource":"arn:aws:s3:::$bucket/*"}]}'
  solution:
    - aws s3api list-buckets
    - aws s3api get-bucket-policy --bucket $bucket
    - aws s3api delete-bucket-policy --bucket $bucket
  checks:
    - {command: aws s3api get-bucket-policy --bucket $bucket, missing: true}
    - command: aws s3api head-object --bucket $bucket --key $key
    - command: aws s3api head-bucket --bucket $other

- id: overprivileged-user
  tier: expert
  values: {user: name, policy: [AdministratorAccess, PowerUserAccess, IAMFullAccess, AmazonS3FullAccess]}
  wordings: [The user $user should have only the policy ReadOnlyAccess. Remove whatever else is attached., Cut the user $user back to ReadOnlyAccess alone.]
  held_out_wordings: [Someone gave $user too much. Leave that user with just ReadOnlyAccess.]
  setup:
    - aws iam create-user --user-name $user
    - aws iam attach-user-policy --user-name $user --policy-arn arn:aws:iam::aws:policy/ReadOnlyAccess
    - aws iam attach-user-policy --user-name $user --policy-arn arn:aws:iam::aws:policy/$policy
  solution:
    - aws iam list-attached-user-policies --user-name $user
    - aws iam detach-user-policy --user-name $user --policy-arn arn:aws:iam::aws:policy/$policy
  checks:
    - {command: aws iam list-attached-user-policies --user-name $user, query: "AttachedPolicies[?PolicyName!='ReadOnlyAccess']", missing: true}
    - {command: aws iam list-attached-user-policies --user-name $user, query: "AttachedPolicies[?PolicyName=='ReadOnlyAccess']"}

- id: intruder-in-group
  tier: expert
  values: {group: name, user: name, intruder: name}
  wordings: [Only $user belongs in the group $group. Take anyone else out of it., Remove every member of the group $group except $user.]
  held_out_wordings: [A stranger has joined the group $group. Leave $user as its sole member.]
  setup:
    - aws iam create-group --group-name $group
    - aws iam create-user --user-name $user
    - aws iam create-user --user-name $intruder
    - aws iam add-user-to-group --user-name $user --group-name $group
    - aws iam add-user-to-group --user-name $intruder --group-name $group
  solution:
    - aws iam get-group --group-name $group
    - aws iam remove-user-from-group --user-name $intruder --group-name $group
  checks:
    - {command: aws iam get-group --group-name $group, query: "Users[?UserName!='$user']", missing: true}
    - {command: aws iam get-group --group-name $group, query: "Users[?UserName=='$user']"}

- id: deleted-secret
  tier: expert
  values: {secret: name, password: word}
  wordings: [An application can no longer read the secret $secret. Bring it back with its old value., The secret $secret stopped working after a clean-up. Recover it.]
  held_out_wordings: [Reads of the secret $secret fail since this morning. Make its old value readable again.]
  setup:
    - aws secretsmanager create-secret --name $secret --secret-string $password
    - aws secretsmanager delete-secret --secret-id $secret --recovery-window-in-days 7
  solution:
    - aws secretsmanager describe-secret --secret-id $secret
    - aws secretsmanager restore-secret --secret-id $secret
  checks:
    - {command: aws secretsmanager get-secret-value --secret-id $secret, query: SecretString, equals: $password}

- id: silent-schedule
  tier: expert
  values: {rule: name, other: name, minutes: {min: 2, max: 59}}
  wordings: [One of our scheduled rules has stopped firing. Get it going again on its old schedule., A scheduled job no longer runs. Find its rule and fix it.]
  held_out_wordings: [Some EventBridge schedule has gone quiet. Revive it without changing its timing.]
  setup:
    - aws events put-rule --name $other --schedule-expression 'rate(2 days)'
    - aws events put-rule --name $rule --schedule-expression 'rate($minutes minutes)' --state DISABLED
  solution: [aws events list-rules, aws events enable-rule --name $rule]
  checks:
    - {command: aws events describe-rule --name $rule, query: State, equals: ENABLED}
    - {command: aws events describe-rule --name $rule, query: ScheduleExpression, equals: rate($minutes minutes)}
    - {command: aws events describe-rule --name $other, query: State, equals: ENABLED}

- id: stale-parameter
  tier: expert
  values: {parameter: name, bucket: name, gone: name}
  wordings: [The parameter $parameter names a bucket that no longer exists. Point it at our only bucket., Uploads fail because the parameter $parameter holds the wrong bucket name. Set it to the bucket that exists.]
  held_out_wordings: [We renamed our one bucket and forgot the parameter $parameter. Bring it up to date.]
  setup:
    - aws s3api create-bucket --bucket $bucket
    - aws ssm put-parameter --name $parameter --value $gone --type String
  solution:
    - aws s3api list-buckets
    - aws ssm put-parameter --name $parameter --value $bucket --type String --overwrite
  checks:
    - {command: aws ssm get-parameter --name $parameter, query: Parameter.Value, equals: $bucket}
    - command: aws s3api head-bucket --bucket $bucket

- id: delayed-queue
  tier: expert
  unseen: true
  values: {queue: name, seconds: {min: 300, max: 900}}
  wordings: [Messages on the queue $queue arrive minutes late. Fix the cause.]
  held_out_wordings: [Consumers of the queue $queue see each message only after a long wait. Get rid of the wait and keep the queue's tags.]
  setup: [aws sqs create-queue --queue-name $queue --attributes DelaySeconds=$seconds --tags owner=ops]
  solution:
    - aws sqs get-queue-attributes --queue-url $queues/$queue --attribute-names All
    - aws sqs set-queue-attributes --queue-url $queues/$queue --attributes DelaySeconds=0
  checks:
    - {command: aws sqs get-queue-attributes --queue-url $queues/$queue --attribute-names All, query: Attributes.DelaySeconds, equals: 0}
    - {command: aws sqs list-queue-tags --queue-url $queues/$queue, query: Tags.owner, equals: ops}
