# Make or change one thing. Later tiers use these as parts.

- id: create-bucket
  tier: beginner
  values: {bucket: name}
  wordings: [Create an S3 bucket named $bucket., Make a bucket called $bucket., Set up the bucket $bucket in S3., Add a new bucket $bucket.]
  held_out_wordings: [Provision a bucket with the name $bucket., We need a new S3 bucket called $bucket.]
  solution: [aws s3api create-bucket --bucket $bucket]
  checks: [command: aws s3api head-bucket --bucket $bucket]

- id: enable-versioning
  tier: beginner
  values: {bucket: name}
  wordings: [Enable versioning on the bucket $bucket., Turn on versioning for $bucket., Make the bucket $bucket keep object versions.]
  held_out_wordings: [Switch versioning on for the bucket $bucket., The bucket $bucket must have versioning enabled.]
  setup: [aws s3api create-bucket --bucket $bucket]
  solution: [aws s3api put-bucket-versioning --bucket $bucket --versioning-configuration Status=Enabled]
  checks:
    - {command: aws s3api get-bucket-versioning --bucket $bucket, query: Status, equals: Enabled}

- id: put-object
  tier: beginner
  values: {bucket: name, key: word}
  wordings: [Put an empty object with the key $key into the bucket $bucket., Store an empty object $key in $bucket., "In the bucket $bucket, add an empty object named $key."]
  held_out_wordings: [Place an empty object called $key in the bucket $bucket., The bucket $bucket needs an empty object with the key $key.]
  setup: [aws s3api create-bucket --bucket $bucket]
  solution: [aws s3api put-object --bucket $bucket --key $key]
  checks: [command: aws s3api head-object --bucket $bucket --key $key]

- id: tag-bucket
  tier: beginner
  values: {bucket: name, team: word}
  wordings: [Tag the bucket $bucket with team=$team., Give the bucket $bucket the tag team with the value $team.]
  held_out_wordings: [Label the bucket $bucket with the tag team=$team.]
  setup: [aws s3api create-bucket --bucket $bucket]
  solution:
    - aws s3api put-bucket-tagging --bucket $bucket --tagging 'TagSet=[{Key=team,Value=$team}]'
  checks:
    - {command: aws s3api get-bucket-tagging --bucket $bucket, query: "TagSet[?Key=='team'] | [0].Value", equals: $team}

- id: block-public-policies
  tier: beginner
  values: {bucket: name}
  wordings: [Block public policies on the bucket $bucket., Set the public access block of $bucket to block public policies.]
  held_out_wordings: [The bucket $bucket must block public policies.]
  setup:
    - aws s3api create-bucket --bucket $bucket
  solution: [aws s3api put-public-access-block --bucket $bucket --public-access-block-configuration BlockPublicPolicy=true]
  checks:
    - {command: aws s3api get-public-access-block --bucket $bucket, query: PublicAccessBlockConfiguration.BlockPublicPolicy}

- id: create-queue
  tier: beginner
  values: {queue: name}
  wordings: [Create an SQS queue named $queue., Make a queue called $queue., Set up the queue $queue in SQS., Add a new queue $queue.]
  held_out_wordings: [Provision a queue with the name $queue., We need a new SQS queue called $queue.]
  solution: [aws sqs create-queue --queue-name $queue]
  checks: [command: aws sqs get-queue-url --queue-name $queue]

- id: set-visibility-timeout
  tier: beginner
  values: {queue: name, seconds: {min: 40, max: 900}}
  wordings: [Set the visibility timeout of the queue $queue to $seconds seconds., Give the queue $queue a visibility timeout of $seconds seconds.]
  held_out_wordings: [The queue $queue should have a visibility timeout of $seconds seconds.]
  setup: [aws sqs create-queue --queue-name $queue]
  solution: [aws sqs set-queue-attributes --queue-url $queues/$queue --attributes VisibilityTimeout=$seconds]
  checks:
    - command: aws sqs get-queue-attributes --queue-url $queues/$queue --attribute-names All
      query: Attributes.VisibilityTimeout
      equals: $seconds

- id: tag-queue
  tier: beginner
  values: {queue: name, team: word}
  wordings: [Tag the queue $queue with team=$team., Give the queue $queue the tag team with the value $team.]
  held_out_wordings: [Label the queue $queue with the tag team=$team.]
  setup: [aws sqs create-queue --queue-name $queue]
  solution: [aws sqs tag-queue --queue-url $queues/$queue --tags team=$team]
  checks:
    - {command: aws sqs list-queue-tags --queue-url $queues/$queue, query: Tags.team, equals: $team}

- id: create-topic
  tier: beginner
  values: {topic: name}
  wordings: [Create an SNS topic named $topic., Make a topic called $topic., Set up the topic $topic in SNS., Add a new topic $topic.]
  held_out_wordings: [Provision a topic with the name $topic., We need a new SNS topic called $topic.]
  solution: [aws sns create-topic --name $topic]
  checks:
    - command: aws sns get-topic-attributes --topic-arn arn:aws:sns:$region:$account:$topic

- id: subscribe-queue
  tier: beginner
  values: {topic: name, queue: name}
  wordings: [Subscribe the queue $queue to the topic $topic., Have the topic $topic deliver to the queue $queue.]
  held_out_wordings: [Messages on the topic $topic should reach the queue $queue.]
  setup: [aws sns create-topic --name $topic, aws sqs create-queue --queue-name $queue]
  solution:
    - aws sns subscribe --topic-arn arn:aws:sns:$region:$account:$topic --protocol sqs --notification-endpoint arn:aws:sqs:$region:$account:$queue
  checks:
    - command: aws sns list-subscriptions-by-topic --topic-arn arn:aws:sns:$region:$account:$topic
      query: "Subscriptions[?Protocol=='sqs' && Endpoint=='arn:aws:sqs:$region:$account:$queue']"

- id: create-user
  tier: beginner
  values: {user: name}
  wordings: [Create an IAM user named $user., Make a user called $user., Set up the user $user in IAM., Add a new user $user.]
  held_out_wordings: [Provision a user with the name $user., We need a new IAM user called $user.]
  solution: [aws iam create-user --user-name $user]
  checks: [command: aws iam get-user --user-name $user]

- id: create-group
  tier: beginner
  values: {group: name}
  wordings: [Create an IAM group named $group., Make an IAM group called $group., Set up the group $group in IAM., Add a new IAM group $group.]
  held_out_wordings: [Provision an IAM group with the name $group., We need a new IAM group called $group.]
  solution: [aws iam create-group --group-name $group]
  checks: [command: aws iam get-group --group-name $group]

- id: add-user-to-group
  tier: beginner
  values: {user: name, group: name}
  wordings: [Add the user $user to the group $group., Make $user a member of the group $group., Put the user $user in the group $group.]
  held_out_wordings: [Move the user $user into the group $group., The user $user should be a member of the group $group.]
  setup: [aws iam create-user --user-name $user, aws iam create-group --group-name $group]
  solution: [aws iam add-user-to-group --user-name $user --group-name $group]
  checks:
    - {command: aws iam get-group --group-name $group, query: "Users[?UserName=='$user']"}

- id: create-role
  tier: beginner
  values: {role: name, service: [lambda, ec2, events, glue, states, sns, firehose, ecs-tasks]}
  wordings: [Create a role named $role that $service.amazonaws.com can assume., Make the IAM role $role and let it trust $service.amazonaws.com.]
  held_out_wordings: [We need a role called $role for $service.amazonaws.com to assume.]
  solution:
    - >-
      aws iam create-role --role-name $role --assume-role-policy-document
      '{"Statement":[{"Effect":"Allow","Principal":{"Service":"$service.amazonaws.com"},"Action":"sts:AssumeRole"}]}'
  checks:
    - command: aws iam get-role --role-name $role
      query: "contains([[Role.AssumeRolePolicyDocument.Statement][] | [?Effect=='Allow'].Principal.Service][][], '$service.amazonaws.com')"

- id: attach-role-policy
  tier: beginner
  values:
    role: name
    service: [lambda, ec2, events, glue, states, sns, firehose, ecs-tasks]
    policy: [AmazonS3ReadOnlyAccess, AmazonSQSFullAccess, AmazonSNSFullAccess, ReadOnlyAccess, AmazonDynamoDBFullAccess]
  wordings: [Attach the AWS managed policy $policy to the role $role., Give the role $role the managed policy $policy.]
  held_out_wordings: [The role $role needs the AWS managed policy $policy.]
  setup:
    - >-
      aws iam create-role --role-name $role --assume-role-policy-document
      '{"Statement":[{"Effect":"Allow","Principal":{"Service":"$service.amazonaws.com"},"Action":"sts:AssumeRole"}]}'
  solution:
    - aws iam attach-role-policy --role-name $role --policy-arn arn:aws:iam::aws:policy/$policy
  checks:
    - command: aws iam list-attached-role-policies --role-name $role
      query: "AttachedPolicies[?PolicyArn=='arn:aws:iam::aws:policy/$policy']"

- id: create-log-group
  tier: beginner
  values: {log_group: name}
  wordings: [Create a log group named $log_group., Make a log group called $log_group., Set up the log group $log_group in CloudWatch Logs., Add a new log group $log_group.]
  held_out_wordings: [Provision a log group with the name $log_group., We need a new log group called $log_group.]
  solution: [aws logs create-log-group --log-group-name $log_group]
  checks:
    - {command: aws logs describe-log-groups, query: "logGroups[?logGroupName=='$log_group']"}

- id: set-log-retention
  tier: beginner
  values: {log_group: name, days: [1, 3, 5, 7, 14, 30, 60, 90, 120, 150, 180, 365, 400, 545]}
  wordings: [Set the retention of the log group $log_group to $days days., Keep the logs of $log_group for $days days., Give the log group $log_group a retention of $days days.]
  held_out_wordings: [Retain the logs in $log_group for $days days., The log group $log_group should have a retention period of $days days.]
  setup: [aws logs create-log-group --log-group-name $log_group]
  solution: [aws logs put-retention-policy --log-group-name $log_group --retention-in-days $days]
  checks:
    - {command: aws logs describe-log-groups, query: "logGroups[?logGroupName=='$log_group'] | [0].retentionInDays", equals: $days}

- id: create-log-stream
  tier: beginner
  values: {log_group: name, log_stream: word}
  wordings: [Create a log stream named $log_stream in the log group $log_group., Add the log stream $log_stream to $log_group., "In the log group $log_group, make a log stream called $log_stream."]
  held_out_wordings: [Provision the log stream $log_stream inside the log group $log_group., The log group $log_group needs a log stream called $log_stream.]
  setup: [aws logs create-log-group --log-group-name $log_group]
  solution: [aws logs create-log-stream --log-group-name $log_group --log-stream-name $log_stream]
  checks:
    - {command: aws logs describe-log-streams --log-group-name $log_group, query: "logStreams[?logStreamName=='$log_stream']"}

- id: create-secret
  tier: beginner
  values: {secret: name, password: word}
  wordings: [Create a secret named $secret with the value $password., Make a secret called $secret that holds $password., Store $password in a new secret $secret.]
  held_out_wordings: [Provision the secret $secret with the value $password., We need a new secret called $secret whose value is $password.]
  solution: [aws secretsmanager create-secret --name $secret --secret-string $password]
  checks:
    - {command: aws secretsmanager get-secret-value --secret-id $secret, query: SecretString, equals: $password}

- id: put-parameter
  tier: beginner
  values: {parameter: name, setting: word}
  wordings: [Create an SSM parameter named $parameter with the value $setting., Make a parameter called $parameter that holds $setting., Store $setting in a new parameter $parameter.]
  held_out_wordings: [Provision the parameter $parameter with the value $setting., We need a new parameter called $parameter whose value is $setting.]
  solution: [aws ssm put-parameter --name $parameter --value $setting --type String]
  checks:
    - {command: aws ssm get-parameter --name $parameter --with-decryption, query: Parameter.Value, equals: $setting}

- id: create-repository
  tier: beginner
  values: {repository: name}
  wordings: [Create an ECR repository named $repository., Make a repository called $repository., Set up the repository $repository in ECR., Add a new repository $repository.]
  held_out_wordings: [Provision a repository with the name $repository., We need a new ECR repository called $repository.]
  solution: [aws ecr create-repository --repository-name $repository]
  checks: [command: aws ecr describe-repositories --repository-names $repository]

- id: make-tags-immutable
  tier: beginner
  values: {repository: name}
  wordings: [Make the image tags of the repository $repository immutable., Stop image tags in $repository from being overwritten.]
  held_out_wordings: [The repository $repository must have immutable image tags.]
  setup: [aws ecr create-repository --repository-name $repository]
  solution: [aws ecr put-image-tag-mutability --repository-name $repository --image-tag-mutability IMMUTABLE]
  checks:
    - {command: aws ecr describe-repositories --repository-names $repository, query: "repositories[0].imageTagMutability", equals: IMMUTABLE}

- id: create-table
  tier: beginner
  values: {table: name, column: word}
  wordings: [Create an on-demand DynamoDB table named $table with the string key $column., Make a table called $table whose partition key is the string $column.]
  held_out_wordings: [We need a table $table that is keyed by the string $column.]
  solution:
    - >-
      aws dynamodb create-table --table-name $table --attribute-definitions AttributeName=$column,AttributeType=S
      --key-schema AttributeName=$column,KeyType=HASH --billing-mode PAY_PER_REQUEST
  checks:
    - command: aws dynamodb describe-table --table-name $table
      query: "Table.KeySchema[0].AttributeName=='$column' && Table.AttributeDefinitions[?AttributeName=='$column' && AttributeType=='S']"

- id: put-item
  tier: beginner
  values: {table: name, column: word, item: word}
  wordings: [Put an item whose $column is $item into the table $table., Add an item to the table $table with $column set to $item.]
  held_out_wordings: [The table $table should hold an item with the $column $item.]
  setup:
    - >-
      aws dynamodb create-table --table-name $table --attribute-definitions AttributeName=$column,AttributeType=S
      --key-schema AttributeName=$column,KeyType=HASH --billing-mode PAY_PER_REQUEST
  solution:
    - aws dynamodb put-item --table-name $table --item '{"$column":{"S":"$item"}}'
  checks:
    - command: aws dynamodb get-item --table-name $table --key '{"$column":{"S":"$item"}}'
      query: Item

- id: create-stream
  tier: beginner
  values: {stream: name, shards: {min: 1, max: 8}}
  wordings: [Create a Kinesis stream named $stream with $shards shards., Make a Kinesis stream called $stream whose shard count is $shards.]
  held_out_wordings: [We need a Kinesis stream $stream that has $shards shards.]
  solution: [aws kinesis create-stream --stream-name $stream --shard-count $shards]
  checks:
    - {command: aws kinesis describe-stream-summary --stream-name $stream, query: StreamDescriptionSummary.OpenShardCount, equals: $shards}

- id: extend-stream-retention
  tier: beginner
  values: {stream: name, shards: {min: 1, max: 8}, hours: {min: 25, max: 168}}
  wordings: [Raise the retention of the Kinesis stream $stream to $hours hours., Keep the records of the stream $stream for $hours hours.]
  held_out_wordings: [The Kinesis stream $stream should retain records for $hours hours.]
  setup: [aws kinesis create-stream --stream-name $stream --shard-count $shards]
  solution: [aws kinesis increase-stream-retention-period --stream-name $stream --retention-period-hours $hours]
  checks:
    - {command: aws kinesis describe-stream-summary --stream-name $stream, query: StreamDescriptionSummary.RetentionPeriodHours, equals: $hours}

- id: schedule-rule
  tier: beginner
  values: {rule: name, minutes: {min: 2, max: 59}}
  wordings: [Create an EventBridge rule named $rule with a rate of $minutes minutes., Make a rule called $rule that fires at a rate of $minutes minutes.]
  held_out_wordings: [We need a rule $rule on a rate schedule of $minutes minutes.]
  solution: [aws events put-rule --name $rule --schedule-expression 'rate($minutes minutes)']
  checks:
    - {command: aws events describe-rule --name $rule, query: "State=='ENABLED' && ScheduleExpression", equals: rate($minutes minutes)}

- id: create-alarm
  tier: beginner
  values: {alarm: name, metric: word, threshold: {min: 10, max: 99}}
  wordings: [Create an alarm $alarm for when the metric $metric in the namespace App is greater than $threshold., Make a CloudWatch alarm called $alarm that fires when $metric in the namespace App exceeds $threshold.]
  held_out_wordings: [We need an alarm $alarm on the App namespace's metric $metric going above $threshold.]
  solution:
    - >-
      aws cloudwatch put-metric-alarm --alarm-name $alarm --namespace App --metric-name $metric --threshold $threshold
      --comparison-operator GreaterThanThreshold --statistic Average --period 60 --evaluation-periods 1
  checks:
    - command: aws cloudwatch describe-alarms --alarm-names $alarm
      query: "MetricAlarms[?Namespace=='App' && MetricName=='$metric' && ComparisonOperator=='GreaterThanThreshold'] | [0].Threshold"
      equals: $threshold.0

- id: create-event-bus
  tier: beginner
  unseen: true
  values: {bus: name}
  wordings: [Create an event bus named $bus.]
  held_out_wordings: [We need a new event bus called $bus.]
  solution: [aws events create-event-bus --name $bus]
  checks: [command: aws events describe-event-bus --name $bus]
